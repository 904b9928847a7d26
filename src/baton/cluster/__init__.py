"""Who is there, and who starts them."""

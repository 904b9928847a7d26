"""The page pool, and the blocks of it that one sequence holds."""

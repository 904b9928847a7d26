"""Images, video and audio: fetching, normalising, processing and encoding."""

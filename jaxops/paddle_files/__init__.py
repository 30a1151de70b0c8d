"""Reading and writing Paddle's files, with no need of Paddle."""

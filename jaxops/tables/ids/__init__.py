"""The vocabulary, which gives ids rows on the host."""

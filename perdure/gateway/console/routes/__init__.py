"""The pages and their acts."""

"""The real Temporal development server, installed and run on demand."""

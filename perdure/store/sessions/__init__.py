"""What outlasts a reply: transcripts, effects, forks and erasing."""

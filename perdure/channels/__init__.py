"""Ways to tell people and services of a waiting call or an ended reply. Each is middleware."""

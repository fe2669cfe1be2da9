"""What each backend is and what it cannot do. Nothing here imports a backend's library."""

"""What a compile did, and why."""

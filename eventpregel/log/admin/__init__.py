"""What is done to a log apart from running graphs in it. Each part loads on first use."""

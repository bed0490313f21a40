"""What users build and call."""

"""Runnable graphs."""

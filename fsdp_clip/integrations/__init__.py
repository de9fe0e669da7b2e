"""Adapters for training frameworks. Each imports its framework only when imported itself."""

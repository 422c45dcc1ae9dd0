"""Runs a file of prompts: in bounded memory, on any number of ranks, and again after a kill."""

"""Chats: from messages to a prompt, and from an answer's ids to its reasoning, text and calls."""

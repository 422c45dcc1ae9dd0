"""The HTTP server: Megatron's protocol and OpenAI's, in front of one worker."""

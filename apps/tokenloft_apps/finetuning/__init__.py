"""Fine-tuning jobs: from a file of example chats to a private LoRA adapter."""

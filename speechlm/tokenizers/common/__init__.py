"""What several types of tokenizer share."""

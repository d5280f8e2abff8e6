"""Other tools' formats: Hugging Face, GGUF and PEFT."""

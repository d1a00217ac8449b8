"""Between text and tokens: tokenizing, chat templates, detokenizing, stop strings, and parsers of replies."""

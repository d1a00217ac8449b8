"""Model families. Each states its Shape and its weights' Names; one Transformer is built from the two."""

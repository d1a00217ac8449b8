"""Running a step: its inputs, the model's pass, sampling, overlap on a GPU, and the memory that all of it takes."""

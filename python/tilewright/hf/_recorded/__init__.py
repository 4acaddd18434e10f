"""Records a model's decode step as a program, and replays it."""

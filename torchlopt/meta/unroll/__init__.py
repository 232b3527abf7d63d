"""Running inner problems: steps, slots, particles and the lengths of episodes."""

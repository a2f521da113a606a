"""Graph capture, the guard and the compiler. Every private name of torch that hotloop uses is in this package."""

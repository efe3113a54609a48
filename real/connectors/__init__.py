"""KV that outlives its request, for another replica or for later. It travels as entries of one block each."""

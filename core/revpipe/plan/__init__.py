"""Plans: the schedule, the cut and each layer's policy, as asked for or as found by measuring."""

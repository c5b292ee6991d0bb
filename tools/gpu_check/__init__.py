"""The whole story of a GPU changing hands, on real hardware or on the simulated driver."""

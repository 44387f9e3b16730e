"""The mathematics. A rule knows nothing of parameters, groups, plans or devices."""

//! Recipes, and the agents that they start.

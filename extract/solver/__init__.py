"""DAG extraction with additive costs. It knows nothing of tensors."""

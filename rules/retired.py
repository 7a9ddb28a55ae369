"""The names of built-in rules that have gone, by the rule that now does their work."""

_BY_SUCCESSOR = {
    "associate_right": """associate_left associate_past_scale transpose_first_product
        transpose_second_product distribute_right_update distribute_left_update""",
    "contract_by_piece": "contract_by_three_pieces",
    "fold_scale": "fold_scale_past_bias",
    "fuse_attention": """fuse_viewed_attention fuse_transposed_attention fuse_cleared_attention
        fuse_rounded_attention""",
    "gather_early": "gather_pairs_early",
    "group_heads": "group_masked_heads",
    "grow_late": """grow_after_unary grow_after_left grow_after_right grow_after_attention
        repeat_after_unary repeat_after_left repeat_after_right repeat_after_both
        repeat_after_attention concat_after_unary concat_after_left concat_three_after_unary
        concat_three_after_left""",
    "merge_products": "merge_biased_products",
    "merge_views": "merge_reshapes merge_permutes merge_slices",
    "split_attention": "split_masked_attention",
    "sum_early": "sum_early_past_bias",
    "sum_parallel": """sum_parallel_past_bias sum_parallel_past_biases absorb_identity
        absorb_identity_past_bias absorb_scaled_identity absorb_normalised_identity""",
}

SUCCESSORS = {name: rule for rule, names in _BY_SUCCESSOR.items() for name in names.split()}

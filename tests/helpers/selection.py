"""Which tests are marked slow, and so left out of a plain `pytest`. CI runs them all.

Most tests have one quick case, and within a file these take turns with the parameters' values. With
`--every-value`, each test has as many as it takes to use every value once.
"""

import collections

# Their parameters are the features themselves, so a plain `pytest` also uses every value.
EVERY_VALUE = {
    "test_a_safe_pair_is_folded",
    "test_activations_at_kinks_and_extremes",
    "test_every_norm_keeps_its_variables_and_results",
    "test_hard_data",
    "test_transform",
    "test_variables_of_0_1_0",
}

# These have no quick case. They take long, and cover features that quick tests also touch.
NOT_QUICK = {
    "test_a_broken_numba_ends_in_one_warning_and_xla",
    "test_a_linen_network_on_flaxs_layers",
    "test_a_scan_to_second_order",
    "test_a_users_code_type_checks",
    "test_an_nnx_network_on_flaxs_layers",
    "test_every_function_lowers",
    "test_every_function_passes",
    "test_export_for_three_platforms_with_a_symbolic_batch",
    "test_forward_mode_and_second_order_under_an_explicit_mesh",
    "test_gradient_of_a_gradient_and_its_vjp",
    "test_importing_adds_no_library_to_those_of_linen",
    "test_importing_and_tiny_calls_need_neither_numba_nor_nnx",
    "test_many_python_threads_at_once",
    "test_more_devices_than_cores",
    "test_nested_jvp_takes_no_more_memory_than_flaxs",
    "test_normalize_passes_with_a_small_std",
    "test_orbax_checkpoints",
    "test_sharded_jit_gathers_no_activations",
    "test_the_command_reports_a_mistake_in_one_line",
    "test_torch_is_not_imported",
    "test_transform_of_the_other_functions",
    "test_two_feature_axes_and_a_convolution",
}

# The longest tests and sweeps, and how many of their cases even `--every-value` takes at most.
LIMITS = {
    "test_a_data_parallel_step_across_two_processes": 0,
    "test_a_resnet50_step_takes_no_more_memory_than_flaxs": 0,
    "test_group_norm_passes_on_every_seed": 0,
    "test_it_trains": 0,
    "test_random_shapes_stay_in_bounds": 0,
    "test_the_bits_do_not_depend_on_the_threads": 0,
    "test_the_cache": 0,
    "test_the_persistent_compilation_cache_serves_a_second_process": 0,
    "test_each_shard_of_an_explicit_mesh_runs_the_kernels": 4,
    "test_every_layer_lowers_for_a_tpu": 4,
    "test_only_statistics_move_in_one_collective_more_at_most": 5,
    "test_ordinary_operation_passes": 4,
    "test_other_layouts": 4,
    "test_random_axes_on_hard_data_agree_with_float64": 4,
    "test_random_layers_agree_with_flax": 8,
}


def slow(items, every_value):
    cases, uses = collections.defaultdict(list), collections.defaultdict(collections.Counter)
    for item in items:
        # Most machines skip the Mosaic cases, so they can stand for no others.
        if hasattr(item, "originalname") and "mosaic" not in item.name.partition("[")[2]:
            cases[item.path, item.originalname].append(item)
    for (path, name), group in cases.items():
        if every_value or name in EVERY_VALUE:
            quick = _covering(group)
        else:
            quick = [] if name in NOT_QUICK else [_take_least_used(group, uses[path])]
        yield from (item for item in group if item not in quick[: LIMITS.get(name)])


def _values(item):
    """A case's parameters, as pairs of a name and the value's text."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return [(name, repr(value)) for name, value in parameters.items()]


def _take_least_used(group, uses):
    item = min(group, key=lambda item: sorted(uses[value] for value in _values(item)))
    uses.update(_values(item))
    return item


def _covering(group):
    """A few cases that between them use every value of every parameter."""
    values, uses = {value for item in group for value in _values(item)}, collections.Counter()
    chosen = [_take_least_used(group, uses)]
    while values - uses.keys():
        chosen.append(_take_least_used(group, uses))
    return chosen

"""Which tests are marked slow, and so left out of a plain `pytest`. CI runs them all.

A test's quick cases are a few that between them use each value of each parameter. Its other
combinations are slow.
"""

import collections

# Long sweeps over one feature, and how many of their cases are quick at most.
LIMITS = {
    "test_a_data_parallel_step_across_two_processes": 0,
    "test_a_half_precision_residual_costs_no_accuracy": 3,
    "test_a_resnet50_step_takes_no_more_memory_than_flaxs": 0,
    "test_each_argument_alone_agrees_with_plain_autodiff": 2,
    "test_every_layer_lowers_for_a_tpu": 4,
    "test_float64_jacobian": 2,
    "test_group_norm_passes_on_every_seed": 0,
    "test_it_trains": 0,
    "test_only_statistics_move_in_one_collective_more_at_most": 3,
    "test_ordinary_operation_passes": 4,
    "test_other_layouts": 4,
    "test_padded_sparse_periodic_and_one_odd_slice": 3,
    "test_random_axes_on_hard_data_agree_with_float64": 4,
    "test_random_layers_agree_with_flax": 8,
    "test_random_shapes_stay_in_bounds": 0,
    "test_second_order": 4,
    "test_shapes_dtypes_and_one_trace": 2,
    "test_the_backward_pass_keeps_x_and_little_else": 5,
    "test_the_bits_do_not_depend_on_the_threads": 0,
    "test_the_cache": 0,
    "test_the_persistent_compilation_cache_serves_a_second_process": 0,
}


def slow(items):
    cases = collections.defaultdict(list)
    for item in items:
        # Most machines skip the Mosaic cases, so they can stand for no others.
        if hasattr(item, "originalname") and "mosaic" not in item.name.partition("[")[2]:
            cases[item.path, item.originalname].append(item)
    for (_, name), group in cases.items():
        quick = _covering(group)[: LIMITS.get(name)]
        yield from (item for item in group if item not in quick)


def _values(group):
    """Each case's parameters, as pairs of a name and the value's text."""
    given = (item.callspec.params if hasattr(item, "callspec") else {} for item in group)
    return {
        item: [(name, repr(value)) for name, value in parameters.items()]
        for item, parameters in zip(group, given, strict=True)
    }


def _covering(group):
    """Takes the case with the most unused values, and the least used others, until none is left."""
    values, uses, chosen = _values(group), collections.Counter(), []
    while True:
        item = min(group, key=lambda item: sorted(uses[value] for value in values[item]))
        if chosen and all(uses[value] for value in values[item]):
            return chosen
        chosen.append(item)
        uses.update(values[item])

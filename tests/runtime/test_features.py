"""The features that are read from the CPU are those that LLVM finds."""

import llvmlite.binding as llvm

from eggfuse.runtime import features


def test_the_hosts_features_agree_with_llvms():
    host, theirs = features.host(), llvm.get_host_cpu_features()
    both = [name for name in features.KNOWN[host.architecture] if name in theirs]
    assert both and [n for n in both if theirs[n]] == [n for n in both if n in host.features]


def test_a_feature_brings_all_that_it_implies_and_an_unknown_one_is_unmet():
    assert features.with_implied("x86_64", ["fma"])[-3:] == ("sse4.2", "avx", "fma")
    assert features.Needs(features.host().architecture, ("warp",)).unmet() == "this CPU lacks warp"

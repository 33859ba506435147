"""Cases in which a peer departs from the specification, and so is no witness."""


def is_known_fault(peer, case):
    x, attribute = case.inputs[0], case.attributes.get
    # Where no tree votes for a target, both leave out the base value that is "added to final prediction".
    if attribute("aggregate_function") in ("MIN", "MAX"):
        votes = list(zip(attribute("target_treeids"), attribute("target_ids"), strict=True))
        return not all(any(votes.count((tree, target)) == 2 for tree in (0, 1)) for target in (0, 1))
    if peer == "onnxruntime":
        # Its CPU kernel normalizes the softmax's weights whatever the attribute says.
        return case.op == "QMoE" and not attribute("normalize_routing_weights") and case.inputs[14] is None
    if case.domain == "com.microsoft":
        return True  # It runs any operator of the same name as a standard one.
    faults = {
        # The result has the input's type.
        "ReduceSumSquare": x.dtype.name in ("int32", "uint32"),
        # The mean of nothing is undefined.
        "ReduceMean": x.size == 0 and x.dtype.kind != "f",
        # Before opset 13 these flatten the input at the axis.
        **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), case.opset < 13),
        # Unsorted results are taken along the axis, not along the first one.
        "Unique": attribute("sorted") == 0 and attribute("axis", 0) != 0,
        # What a window overhangs under ceil_mode is not padding, and does not move the first window.
        "AveragePool": attribute("ceil_mode") == 1,
        # A norm is not scaled up for the taps that a window lacks.
        "LpPool": attribute("ceil_mode") == 1,
        # The specification points to PyTorch, which takes each cubic tap to the border, not the position.
        "GridSample": attribute("mode") == "cubic" and attribute("padding_mode") == "border",
        # Stop words match in any case unless is_case_sensitive is set.
        "StringNormalizer": attribute("case_change_action") == "NONE",
    }
    return faults.get(case.op, False)

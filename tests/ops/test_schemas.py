import schemas


def test_a_new_version_of_an_operator_fails_the_check_and_names_its_kernel_and_its_rule():
    lines = schemas.REVIEWED.read_text().splitlines()
    before_opset_29 = [line.split(" 29=")[0] if line.startswith("Gemm ") else line for line in lines]
    (message,) = schemas.find_unreviewed("\n".join(before_opset_29))
    assert message.startswith("Gemm is new or changed at 29.")
    assert "ops/linear_algebra.cpp" in message and "linear.cpp" in message


def test_a_correction_in_place_fails_the_check(monkeypatch):
    describe = schemas.describe
    monkeypatch.setattr(schemas, "describe", lambda schema: describe(schema).replace("fully-masked", "empty"))
    (message,) = schemas.find_unreviewed(schemas.REVIEWED.read_text())
    assert message.startswith("Attention is new or changed at 23, 24, 25.")

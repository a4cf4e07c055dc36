import pytest

from tests.support.heads import Eagle, Eagle3, Mtp, fit, make_head


@pytest.fixture(scope="session")
def fitted(tmp_path_factory):
    """By method: (target, head, the model's folder, the speculative config)."""
    made = {}

    def get(method):
        if method not in made:
            folder = tmp_path_factory.mktemp(method)
            kind = {"eagle": Eagle, "eagle3": Eagle3, "mtp": Mtp}[method]
            target, head = make_head(kind, folder / "target")
            fit(head, target)
            made[method] = target, head, *head.save(folder / "target", folder / "head")
        return made[method]

    return get

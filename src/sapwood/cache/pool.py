"""Which pages are free."""


class PagePool:
    """The free pages. It reuses one before it touches a new one, so memory grows only with use."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._returned: list[int] = []
        self._num_touched = 0

    @property
    def num_free(self) -> int:
        return self.num_pages - self._num_touched + len(self._returned)

    def take(self) -> int:
        if self._returned:
            return self._returned.pop()
        assert self._num_touched < self.num_pages
        self._num_touched += 1
        return self._num_touched - 1

    def give_back(self, page_id: int) -> None:
        self._returned.append(page_id)

    def give_back_all(self, page_ids: list[int]) -> None:
        self._returned += reversed(page_ids)

    def free_ids(self) -> list[int]:
        return [*self._returned, *range(self._num_touched, self.num_pages)]

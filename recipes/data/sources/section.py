"""The keys of `data`, or of one source of `data.mix`, and the sources that their two paths name."""

from collections.abc import Callable
from pathlib import Path

from gacc.launcher.errors import InputError
from gacc.recipes.data import cache
from gacc.recipes.data.edition import Edition
from gacc.recipes.data.formats import tokens
from gacc.recipes.data.formats.rows import Fields
from gacc.recipes.data.sources.demo import Demo
from gacc.recipes.data.sources.files import Files, describe_files
from gacc.recipes.data.sources.hub_dataset import PREFIX, HubDataset, local_files
from gacc.recipes.data.sources.paths import Finder, Found
from gacc.recipes.data.sources.source import Source, Split
from gacc.recipes.data.sources.token_files import TokenFiles, token_files_among
from gacc.recipes.settings import Data, sections

FieldsOf = Callable[[Data], Fields]
"""Says what to take from the rows of a section with these keys."""


class Section:
    def __init__(self, data: Data, name: str | None, fields_of: FieldsOf, edition: Edition) -> None:
        """`name` is that of a source in `data.mix`, or None for the keys of `data` itself."""
        self.name = name
        self.key = "data" if name is None else f"data.mix.{name}"
        self.data = data
        """The keys that hold for this section. A source of a mix takes from `data` those that it does not set."""
        if name is not None:
            own = sections(data)[self.key].model_dump(exclude={"weight"}, exclude_none=True)
            self.data = data.model_copy(update={"mix": None, "eval_path": None} | own)
        self._shared = Data() if data.mix is None else data
        """The keys that all the sources of a mix share. With no mix, the defaults."""
        self._fields_of = fields_of
        self._edition = edition
        self._finder = Finder(edition)
        self._sources: dict[Split, Source] = {}

    def own_splits(self) -> list[Split]:
        """The splits that have a source of their own. In a mix, `data` itself has none for training."""
        splits: list[Split] = ["train"] if self.data.mix is None else []
        if self.data.eval_path:
            splits.append("eval")
        return splits

    def stored_in(self, split: Split) -> Split:
        """The split whose source holds this one. With no `eval_path`, evaluation has a share of the training source."""
        return split if self.data.eval_path else "train"

    def source(self, split: Split) -> Source:
        split = self.stored_in(split)
        if split not in self._sources:
            self._sources[split] = self._open(split)
        return self._sources[split]

    def _open(self, split: Split) -> Source:
        fields = self._fields_of(self.data)
        key = f"{self.key}.path" if split == "train" else f"{self.key}.eval_path"
        path = self.data.path if split == "train" else self.data.eval_path
        if path is None:
            return _demo(fields)
        if path.startswith(PREFIX):
            return self._open_dataset(split, path, key, fields)
        found = self._finder.find(path, key)
        if split == "train":
            files, evaluated = self._without_eval_files(found.files)
            found = Found(files, found.left_out | evaluated)
        name = f"{key}: {path}"
        try:
            if token_files := token_files_among(found.files, self.data, name):
                return self._open_token_files(name, token_files, found)
            formats = self._formats(split, found.files, fields)
            source = Files(name, formats, found.left_out, fields, self._edition, cache.folder(self.data.cache_dir))
        except OSError as error:
            raise InputError(f"{name}: cannot read {error.filename}: {error.strerror}.") from None
        self._check_formats(split, path, set(formats.values()))
        return source

    def _open_dataset(self, split: Split, path: str, key: str, fields: Fields) -> HubDataset:
        files = self._files_of(path, key) if split == "train" else []
        if files:
            files, left_out = self._without_eval_files(files)
            if left_out:
                return HubDataset(path, key, fields, self._edition, files, describe_files({}, left_out))
        return HubDataset(path, key, fields, self._edition)

    def _open_token_files(self, name: str, paths: list[Path], found: Found) -> TokenFiles:
        files = [tokens.locate(path, self.data.token_dtype, f"{self.key}.token_dtype") for path in paths]
        formats = {file.path: f"{file.kind} tokens of {file.dtype.name}" for file in files}
        left_out = found.left_out | dict.fromkeys(set(found.files) - set(paths), "not tokens")
        return TokenFiles(name, files, describe_files(formats, left_out))

    def _formats(self, split: Split, files: list[Path], fields: Fields) -> dict[Path, str]:
        if self.data.format:
            return dict.fromkeys(files, self.data.format)
        format_of = self._edition.training_format_of if split == "train" else self._edition.eval_format_of
        return {file: format_of(file, fields) for file in files}

    def _check_formats(self, split: Split, path: str, formats: set[str]) -> None:
        """Refuses keys that these formats have no use for. One that a mix shares may be meant for another source."""
        data = self.data
        has_own_field = data.text_field not in ("text", self._shared.text_field)
        if split == "train" and has_own_field and formats == {"text"}:
            raise InputError(
                f"{self.key}.text_field={data.text_field}, but {path} is read as plain text, which has no fields. "
                "For rows, give the files an ending such as .jsonl or .csv, or set data.format."
            )
        has_own_encoding = data.encoding != self._shared.encoding
        if has_own_encoding and not data.eval_path and formats <= {"parquet", "arrow"}:
            raise InputError(
                f"{self.key}.encoding={data.encoding}, but {path} is Parquet or Arrow, which is UTF-8. Leave it out."
            )

    def _without_eval_files(self, files: list[Path]) -> Found:
        """Leaves out of a training source the files of every `eval_path`, which often lie in its folder.

        Only a source whose own `eval_path`, or `data.eval_path`, names just its files is scored on what it trains on.
        """
        own = {"data.eval_path": self._shared.eval_path, f"{self.key}.eval_path": self.data.eval_path}
        others = {key: path for key, path in self._eval_paths_of_mix().items() if path not in own.values()}
        left_out: dict[Path, str] = {}
        for key, path in [*others.items(), *own.items()]:
            if path is None:
                continue
            evaluated = {file.resolve() for file in self._files_of(path, key)}
            if not evaluated:
                continue
            rest = [file for file in files if file.resolve() not in evaluated]
            if rest:
                left_out |= dict.fromkeys(set(files) - set(rest), f"in {key}")
                files = rest
                continue
            is_on_purpose = key in own and evaluated == {file.resolve() for file in (*files, *left_out)}
            if self._edition.keeps_held_out_apart and self._is_trained() and not is_on_purpose:
                raise InputError(
                    f"{self.key}.path={self.data.path} has only files that {key}={path} evaluates on, so it would "
                    "train on held-out data. Name other files in one of the two."
                )
        return Found(files, left_out)

    def _eval_paths_of_mix(self) -> dict[str, str | None]:
        if not self._edition.keeps_held_out_apart:
            return {}
        return {f"{key}.eval_path": section.eval_path for key, section in sections(self._shared).items()}

    def _is_trained(self) -> bool:
        mix = self._shared.mix
        return mix is None or self.name is None or mix[self.name].weight != 0

    def _files_of(self, path: str, key: str) -> list[Path]:
        """The files that a path reads, as far as training and evaluation are kept apart by them."""
        if not path.startswith(PREFIX):
            return self._finder.find(path, key).files
        return local_files(path, key) if self._edition.keeps_held_out_apart else []


def _demo(fields: Fields) -> Demo:
    wanted = list(fields.wanted().values())
    if wanted != ["text"]:
        raise InputError(f"data.path is not set. Give rows with the fields {', '.join(wanted)}.")
    return Demo()

"""An S3 bucket for the store's large values. Credentials and endpoint follow AWS's own settings."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from perdure_protocol.errors import Unavailable
from perdure_store.threads import Threads

T = TypeVar("T")

_REQUESTS_AT_ONCE = 8


class Bucket:
    def __init__(self, url: str) -> None:
        self._bucket, _, prefix = url.removeprefix("s3://").rstrip("/").partition("/")
        if not url.startswith("s3://") or not self._bucket or "@" in url:
            raise Unavailable("PERDURE_STORE_S3 is not understood. Set it to s3://bucket/prefix.")
        self.url = url
        self._prefix = f"{prefix}/" if prefix else ""
        try:
            import boto3
            from botocore.config import Config
            from botocore.exceptions import BotoCoreError, ClientError
        except ImportError as error:
            raise Unavailable(
                "PERDURE_STORE_S3 needs the S3 client. Run `pip install 'perdure[s3]'`."
            ) from error
        self._faults = (BotoCoreError, ClientError)
        config = Config(connect_timeout=5, retries={"mode": "standard", "max_attempts": 2})
        try:
            self._s3 = boto3.Session().client("s3", config=config)
        except (BotoCoreError, ValueError) as error:
            raise self._unavailable(error) from error
        self._threads = Threads(_REQUESTS_AT_ONCE, thread_name_prefix="perdure-s3")

    def check(self) -> None:
        self._each(lambda bucket: self._s3.head_bucket(Bucket=bucket), [self._bucket])

    def put(self, contents: Mapping[str, bytes]) -> None:
        def put_one(name: str) -> None:
            self._s3.put_object(Bucket=self._bucket, Key=self._prefix + name, Body=contents[name])

        self._each(put_one, contents)

    def get(self, names: Sequence[str]) -> dict[str, bytes]:
        """The objects by name. Missing ones are left out."""
        fetched = zip(names, self._each(self._get_one, names), strict=True)
        return {name: data for name, data in fetched if data is not None}

    def lacking(self, names: Sequence[str]) -> set[str]:
        answers = zip(names, self._each(self._has_one, names), strict=True)
        return {name for name, is_here in answers if not is_here}

    def delete(self, names: Iterable[str]) -> None:
        def delete_one(name: str) -> None:
            self._s3.delete_object(Bucket=self._bucket, Key=self._prefix + name)

        self._each(delete_one, names)

    def _get_one(self, name: str) -> bytes | None:
        try:
            return self._s3.get_object(Bucket=self._bucket, Key=self._prefix + name)["Body"].read()
        except self._s3.exceptions.NoSuchKey:
            return None

    def _has_one(self, name: str) -> bool:
        try:
            self._s3.head_object(Bucket=self._bucket, Key=self._prefix + name)
        except self._s3.exceptions.ClientError as error:
            if error.response["Error"]["Code"] != "404":
                raise
            return False
        return True

    def _each(self, request: Callable[[str], T], names: Iterable[str]) -> list[T]:
        try:
            return list(self._threads.map(request, names))
        except self._faults as error:
            raise self._unavailable(error) from error

    def _unavailable(self, error: Exception) -> Unavailable:
        return Unavailable(
            f"The bucket at {self.url} is unavailable: {str(error).rstrip('.')}. "
            "Check PERDURE_STORE_S3 and the AWS credentials."
        )

"""Turns obstore's errors into `OSError`s that have an errno and a `remedy`.

Most of its errors are of one class, so their text is all that there is to go by. That text is not
passed on whole: it runs to pages, and its URLs can hold an access token.
"""

import errno
import html
import re

from surefoot.storage.protocol import failure

_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE, or the machine's role",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, `gcloud auth application-default login`, or the "
    "machine's service account",
    "az": "AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME with "
    "AZURE_STORAGE_ACCOUNT_KEY or the machine's identity",
}
_STATUS = re.compile(r"(?:status code: |\(code: )(\d{3})\b( [A-Za-z ]+)?")
_CODE = re.compile(r"<Code>(\w+)</Code>|\(code: ([A-Za-z]\w*)\)")
_MESSAGE = re.compile(r"<Message>([^<\n]{1,200})")
_URL = re.compile(r"https?://(?:[^/\s@]*@)?([^/\s?]+)\S*")
_LOOKUP = re.compile(r"performing token request|/latest/api/token|/latest/meta-data|credential pro")
_NO_BUCKET = {"NoSuchBucket", "ContainerNotFound", "InvalidBucketName"}
_BAD_NAME = {"KeyTooLongError", "XMinioInvalidObjectName", "InvalidObjectName", "OutOfRangeInput"}
_WRONG_REGION = {"AuthorizationHeaderMalformed", "PermanentRedirect"}
_FULL = {"XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded"}

# After one of these the request may have been carried out, or may yet be.
UNCERTAIN = (errno.EIO, errno.EAGAIN, errno.ETIMEDOUT, errno.ECONNRESET, errno.ECONNREFUSED)


def credentials_remedy(scheme: str) -> str:
    return f"Check the credentials, which come from {_CREDENTIALS[scheme]}."


def summary(error: BaseException) -> str:
    return _URL.sub(r"\1", str(error).partition("\n")[0])[:300].rstrip(". ")


def translate(error: Exception, scheme: str, bucket: str, *, of_file: bool) -> OSError:
    """`of_file` says that the request was about a file that may be absent."""
    text, _, detail = str(error).partition("\n\nDebug source:")
    found, named, message = _STATUS.search(text), _CODE.search(text), _MESSAGE.search(text)
    status, code = int(found[1]) if found else 0, (named[1] or named[2]) if named else ""
    answer = " ".join(
        filter(None, [found and found[1], code or ((found and found[2]) or "").strip()])
    )
    words = f"The service answered {answer}" if answer else summary(error)
    if answer and message:
        words += f" ({html.unescape(message[1]).rstrip('. ')})"

    if type(error).__name__ == "InvalidPathError":
        remedy = "Rename that object: a name may hold no control character, '//', '.' or '..'."
        return failure(errno.EILSEQ, summary(error), remedy)
    if _LOOKUP.search(text):
        return failure(
            errno.EACCES, f"No credentials were had: {words}", credentials_remedy(scheme)
        )
    if status == 416 or "Wanted range starting at" in text:
        return OSError(errno.ERANGE, "The range starts past the end of the file")
    absent = status == 404 or isinstance(error, FileNotFoundError)
    if absent and of_file and code not in _NO_BUCKET:
        return OSError(errno.ENOENT, "No such object")
    if code == "NoSuchUpload":
        return failure(errno.EIO, words, "Check that nothing aborts the bucket's uploads early.")
    if absent or code in _NO_BUCKET:
        # Not ENOENT, which callers take for a file that was pruned or a folder that is empty.
        remedy = "Create it, or check its spelling, the account and the endpoint."
        return failure(errno.ENXIO, f"There is no bucket '{bucket}'", remedy)
    if code in _WRONG_REGION or "redirect without LOCATION" in text:
        return failure(errno.ENXIO, words, "Set AWS_REGION to the bucket's region.")
    if status in (401, 403) or code in ("AccessDenied", "ExpiredToken", "InvalidToken"):
        remedy = " They must allow listing this folder, and to save, also reading, writing and "
        return failure(errno.EACCES, words, f"{credentials_remedy(scheme)}{remedy}deleting in it.")
    if status == 507 or code in _FULL:
        return failure(errno.ENOSPC, words, "Free some of the bucket's space or quota.")
    if code in _BAD_NAME:
        return failure(errno.EINVAL, words, "Choose a shorter or plainer path.")
    if status in (429, 503):
        return failure(errno.EAGAIN, words, "The service is busy or down; try again later.")
    if "HTTP error" in text and not status:
        host = match[1] if (match := _URL.search(text)) else "the service"
        number, words = errno.ECONNRESET, f"The connection to {host} was lost"
        if "kind: Timeout" in detail or "timed out" in text:
            number, words = errno.ETIMEDOUT, f"{host} did not answer in time"
        elif "kind: Connect" in detail:
            number, words = errno.ECONNREFUSED, f"Could not connect to {host}"
            words += ", whose certificate is not trusted" if "InvalidCertificate" in detail else ""
        return failure(number, words, "Check the network, the endpoint and any proxy.")
    return failure(errno.EIO, words, "Check the bucket's settings and the service's health.")

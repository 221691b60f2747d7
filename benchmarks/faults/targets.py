"""Every parser that the fuzzer can feed, by the name that its command takes."""

from . import parsers, safetensors_parsers

PARSERS = {
    "table": parsers.Table,
    "manifest": parsers.Manifest,
    "state-file": parsers.StateFile,
    "records": parsers.Records,
    "safetensors": safetensors_parsers.Safetensors,
}

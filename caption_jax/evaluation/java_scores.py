"""Runs METEOR and SPICE, which pycocoevalcap ships as Java programs."""

import contextlib
import shutil
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from pycocoevalcap.meteor import meteor as coco_meteor

from caption_jax.common import console
from caption_jax.evaluation.ngram_scores import Tokens

METEOR_DIRECTORY = Path(coco_meteor.__file__).parent
# The total timeout is METEOR_TIMEOUT_SECONDS plus _SECONDS_PER_IMAGE for each image.
METEOR_TIMEOUT_SECONDS = 120.0
_SECONDS_PER_IMAGE = 0.05


class ScoreUnavailableError(Exception):
    """A metric cannot be computed. The message states only the cause; the caller adds the metric's name."""


def _find_java() -> str:
    java = shutil.which("java")
    if java is None:
        raise ScoreUnavailableError("it needs Java, and there is no `java` on the PATH")
    return java


def compute_meteor(candidates: Sequence[Tokens], references: Sequence[Sequence[Tokens]]) -> float:
    """Compute the corpus-level METEOR score.

    This runs pycocoevalcap's JAR directly, because its Python wrapper has no timeout and fails in locales that use a
    decimal comma.

    Args:
        candidates: The tokens of one caption per image.
        references: The tokens of each image's references.

    Returns:
        The score, from 0 to 1.

    Raises:
        ScoreUnavailableError: Java is missing, fails or times out.
    """
    command = [_find_java(), "-Xmx2G", "-Duser.language=en", "-Duser.country=US", "-Dfile.encoding=UTF-8", "-jar"]
    # The JAR locates its data through the URL of its path, which fails if that has a space, so use relative paths.
    command += [coco_meteor.METEOR_JAR, "-", "-", "-stdio", "-l", "en", "-norm", "-a", "data/paraphrase-en.gz"]
    timeout = METEOR_TIMEOUT_SECONDS + _SECONDS_PER_IMAGE * len(candidates)
    scores: list[float] = []

    def request_scores(process: subprocess.Popen[str]) -> None:
        assert process.stdin and process.stdout
        with contextlib.suppress(OSError, ValueError), process.stdin, process.stdout:
            statistics = []
            for candidate, texts in zip(candidates, references, strict=True):
                fields = [" ".join(tokens).replace("|", " ") for tokens in (*texts, candidate)]
                print(" ||| ".join(["SCORE", *fields]), file=process.stdin, flush=True)
                statistics.append(process.stdout.readline().strip())
            print(" ||| ".join(["EVAL", *statistics]), file=process.stdin, flush=True)
            # The process prints one score per image, followed by the corpus score.
            scores.extend([float(process.stdout.readline()) for _ in range(len(candidates) + 1)])

    try:
        process = subprocess.Popen(
            command,
            cwd=METEOR_DIRECTORY,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            encoding="utf-8",
        )
    except OSError as error:
        raise ScoreUnavailableError(f"Java did not start ({error})") from None
    io_thread = threading.Thread(target=request_scores, args=(process,), daemon=True)
    try:
        io_thread.start()
        io_thread.join(timeout)
        if io_thread.is_alive():
            raise ScoreUnavailableError(f"Java timed out after {timeout:.0f} seconds")
    finally:
        process.kill()
        process.wait()
    if not scores:
        raise ScoreUnavailableError("Java exited without a score; METEOR needs Java 8 or later and 2 GB of memory")
    return scores[-1]


def announce_spice() -> None:
    """State SPICE's requirements before any slow work, and whether Java is missing."""
    status = "" if shutil.which("java") else " There is no `java` on the PATH, so it will be omitted."
    console.log_info(f"SPICE needs Java 8 to 14, and downloads Stanford CoreNLP on first use.{status}")


def compute_spice(candidates: Sequence[Tokens], references: Sequence[Sequence[Tokens]]) -> float:
    """Compute the mean SPICE score. The first call downloads Stanford CoreNLP.

    Args:
        candidates: The tokens of one caption per image.
        references: The tokens of each image's references.

    Returns:
        The score, from 0 to 1.

    Raises:
        ScoreUnavailableError: Java is missing or fails, or the download fails.
    """
    from pycocoevalcap.spice.spice import Spice

    _find_java()
    reference_texts = {index: list(map(" ".join, captions)) for index, captions in enumerate(references)}
    candidate_texts = {index: [" ".join(tokens)] for index, tokens in enumerate(candidates)}
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return float(Spice().compute_score(reference_texts, candidate_texts)[0])
    except (OSError, subprocess.CalledProcessError) as error:
        raise ScoreUnavailableError(
            f"it could not run ({error}); it downloads Stanford CoreNLP on first use, and needs Java 8 to 14"
        ) from None

"""The routes that load, describe, edit, train and export models."""

from fastapi import APIRouter

from layerserve.api.management import edits, exports, gates, jobs, training, uploads, versions

router = APIRouter()
# The upload router comes last, because its POST /v1/models/{name} would also match "name:fit".
for _router in (
    versions.read_router,
    versions.write_router,
    gates.router,
    jobs.router,
    training.fit_router,
    training.train_on_batch_router,
    edits.router,
    exports.summary_router,
    exports.download_router,
    uploads.router,
):
    router.include_router(_router)

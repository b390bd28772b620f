"""A real S3 server."""

from testbed.outside.programs import require
from testbed.outside.servers import EngineServer

BUCKET, USER, PASSWORD = "bucket", "tester", "tester-password"
_OFFLINE = {"MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off", "MINIO_BROWSER": "off"}


class Minio(EngineServer):
    """It has one bucket. `env` leads a client to it."""

    health_path = "/minio/health/cluster"

    def __init__(self, port, folder):
        super().__init__(port, folder / "minio.log")
        (folder / "minio" / BUCKET).mkdir(parents=True)
        self.env = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
        }
        command = [require("minio"), "server", "--address", port.address, folder / "minio"]
        account = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "HOME": folder}
        self._launch(command, _OFFLINE | account)

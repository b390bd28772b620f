"""h2's state machine, set up for a proxy. It overrides a private method, so pyproject.toml bounds h2."""

from __future__ import annotations

import logging
import struct
from typing import Any, cast

from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.settings import SettingCodes, Settings
from hyperframe.frame import GoAwayFrame

from capq.net.http2_headers import HeaderDecoder, HeaderEncoder

MAX_ANSWER_HEAD_BYTES = 256 << 10
MIN_UNCOUNTED_STREAMS = 16
_DATA_HEAD = struct.Struct(">IBI")  # A length of 24 bits with the type 0, the flags, and the stream.
_NO_LIMIT = (1 << 31) - 1


class Machine(H2Connection):
    def __init__(
        self,
        *,
        client_side: bool,
        stream_window: int,
        connection_window: int,
        streams: int = _NO_LIMIT,
        head_size: int = MAX_ANSWER_HEAD_BYTES,
    ) -> None:
        config = H2Configuration(
            client_side=client_side,
            header_encoding=None,
            validate_inbound_headers=client_side,  # h2 would end a client's connection; we refuse one request
            validate_outbound_headers=False,
            normalize_outbound_headers=False,
        )
        super().__init__(config)
        self.encoder, self.decoder = cast(Any, (HeaderEncoder(), HeaderDecoder(4 * head_size)))
        self._count_at = 0
        self.is_going_away = False  # the peer has said a graceful GOAWAY
        told = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.MAX_CONCURRENT_STREAMS: streams,
            SettingCodes.INITIAL_WINDOW_SIZE: stream_window,
            SettingCodes.MAX_HEADER_LIST_SIZE: head_size,
        }
        self.local_settings = Settings(client=client_side, initial_values=told)
        self.initiate_connection()
        self.increment_flow_control_window(connection_window - self.inbound_flow_control_window)
        # Past its own limits h2 ends the connection, so they are set higher than those that we enforce.
        lenient = told | {SettingCodes.MAX_CONCURRENT_STREAMS: _NO_LIMIT}
        self.local_settings = Settings(client=client_side, initial_values=lenient)

    @property
    def open_inbound_streams(self) -> int:
        """An upper bound. For each new stream, h2 would go through all the others to forget closed ones."""
        if len(self.streams) >= self._count_at:
            self._count_at = 2 * super().open_inbound_streams + MIN_UNCOUNTED_STREAMS
        return len(self.streams)

    def send_within_window(self, stream_id: int, unsent: bytearray, *, end: bool) -> None:
        """Sends what the window allows, and takes that off `unsent`. `end` ends the stream after it."""
        if end and not unsent:
            self.end_stream(stream_id)
        while unsent:
            size = min(len(unsent), self.local_flow_control_window(stream_id), self.max_outbound_frame_size)
            if size <= 0:
                return
            self.send_data(stream_id, bytes(unsent[:size]), end_stream=end and size == len(unsent))
            del unsent[:size]

    def data_frame(self, stream_id: int, data: bytes) -> bytes:
        """Takes data off the windows, and frames it. Gives nothing if it does not fit in one frame.

        A frame in the middle of a stream changes no state, and `send_data` would double an event's cost.
        """
        stream, size = self.streams[stream_id], len(data)
        if (
            size > self.outbound_flow_control_window
            or size > stream.outbound_flow_control_window
            or size > self.max_outbound_frame_size
        ):
            return b""
        self.outbound_flow_control_window -= size
        stream.outbound_flow_control_window -= size
        return _DATA_HEAD.pack(size << 8, 0, stream_id) + data

    def graceful_goaway(self) -> bytes:
        """Gives a GOAWAY that h2 does not know of, since it would refuse to send anything after one."""
        return self.data_to_send() + GoAwayFrame(0, last_stream_id=self.highest_inbound_stream_id).serialize()

    def _receive_goaway_frame(self, frame: GoAwayFrame) -> Any:
        if frame.error_code or frame.last_stream_id < self.highest_outbound_stream_id:
            return super()._receive_goaway_frame(frame)
        self.is_going_away = True
        return [], []


def warn_unless_attached() -> None:
    if not hasattr(H2Connection, "_receive_goaway_frame"):
        logging.getLogger(__name__).warning(
            "With this version of h2, a peer's graceful GOAWAY cuts its streams"
        )

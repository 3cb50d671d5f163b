"""The ClientApp of a deployed site. Its node config names the `site-directory`."""

from patchid_client.node.client_app import app

__all__ = ["app"]

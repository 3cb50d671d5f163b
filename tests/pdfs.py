"""Writes PDFs object by object, so that tests control their boxes, masks and annotations."""

import io
import zlib

from PIL import Image

FULL_IMAGE = "q 560 0 0 420 20 300 cm /I0 Do Q "
"""Draws the first image at 4:3 on the A4 page, in the rectangle of `FULL_IMAGE_BOX`."""
FULL_IMAGE_BOX = "[20 300 580 720]"
_COLOUR_SPACES = {"RGB": "RGB", "CMYK": "CMYK", "L": "Gray"}


def encode_image(image, image_format="JPEG", **save_options):
    image.save(buffer := io.BytesIO(), image_format, **save_options)
    return buffer.getvalue()


def encode_frames(image_format, first_frame, *other_frames, **save_options):
    # Pillow leaves encoder settings on appended images, which break a later save.
    copies = [frame.copy() for frame in other_frames]
    return encode_image(
        first_frame.copy(), image_format, save_all=True, append_images=copies, **save_options
    )


class PdfBuilder:
    """Images are named /I0, /I1 and so on, in the order in which they are added."""

    def __init__(self, *images):
        self._objects, self._pages, self._images = [b"", b"", b""], [], []
        for image in images:
            self.add_image(image)

    def add_object(self, entries, stream=None):
        """Add a dictionary or a stream, and return a reference to it."""
        body = f"<<{entries}>>".encode()
        if stream is not None:
            body = f"<<{entries}/Length {len(stream)}>>stream\n".encode() + stream + b"\nendstream"
        self._objects.append(body)
        return f"{len(self._objects)} 0 R"

    def add_image(self, source, entries=""):
        """Add the bytes of a JPEG as they are, or a Pillow image losslessly."""
        is_jpeg = isinstance(source, bytes)
        image = Image.open(io.BytesIO(source)) if is_jpeg else source
        reference = self.add_object(
            f"/Subtype/Image/Width {image.width}/Height {image.height}/BitsPerComponent 8"
            f"/ColorSpace/Device{_COLOUR_SPACES[image.mode]}"
            f"/Filter/{'DCTDecode' if is_jpeg else 'FlateDecode'}{entries}",
            source if is_jpeg else zlib.compress(image.tobytes(), 1),
        )
        self._images.append(reference)
        return reference

    def add_stamp(self, image_name, box):
        """Return the page entry of a stamp annotation that shows an image."""
        form = self.add_object(
            "/Subtype/Form/BBox[0 0 1 1]/Resources 3 0 R", f"{image_name} Do".encode()
        )
        return f"/Annots[{self.add_object(f'/Subtype/Stamp/F 4/Rect{box}/AP<</N {form}>>')}]"

    def add_page(self, operators=FULL_IMAGE, entries=""):
        contents = self.add_object("", operators.encode())
        self._pages.append(
            self.add_object(
                f"/Type/Page/Parent 2 0 R/MediaBox[0 0 595 842]/Resources 3 0 R"
                f"/Contents {contents}{entries}"
            )
        )
        return self

    def build(self, catalog_entries="", resources=""):
        names = "".join(f"/I{index} {reference}" for index, reference in enumerate(self._images))
        font = "/Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>"
        self._objects[:3] = (
            f"<</Type/Catalog/Pages 2 0 R{catalog_entries}>>".encode(),
            f"<</Type/Pages/Kids[{' '.join(self._pages)}]/Count {len(self._pages)}>>".encode(),
            f"<</XObject<<{names}>>{font}{resources}>>".encode(),
        )
        content, size = b"%PDF-1.7\n", len(self._objects) + 1
        table = f"xref\n0 {size}\n0000000000 65535 f \n"
        for number, body in enumerate(self._objects, 1):
            table += f"{len(content):010} 00000 n \n"
            content += b"%d 0 obj\n%b\nendobj\n" % (number, body)
        trailer = f"trailer<</Size {size}/Root 1 0 R>>\nstartxref\n{len(content)}\n%%EOF\n"
        return content + (table + trailer).encode()

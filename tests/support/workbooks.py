"""Workbooks for tests, and ways to spoil them."""

from io import BytesIO
from zipfile import ZIP_DEFLATED, ZipFile

import openpyxl

XLSX = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
SHEET = "xl/worksheets/sheet1.xml"


def xlsx(rows=(), change=None, **more_sheets):
    """`change` gets the first sheet, which is named Payments."""
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, own in {"Payments": rows, **more_sheets}.items():
        sheet = workbook.create_sheet(name)
        for row in own:
            sheet.append(row)
    if change:
        change(workbook["Payments"])
    workbook.save(saved := BytesIO())
    return saved.getvalue()


def packed(parts, compression=ZIP_DEFLATED):
    with ZipFile(saved := BytesIO(), "w", compression) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return saved.getvalue()


def parts_of(data):
    with ZipFile(BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def ods(rows_xml):
    names = ("office", "table", "text")
    spaces = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in names)
    content = (
        f"<office:document-content {spaces}><office:body><office:spreadsheet>"
        f'<table:table table:name="Payments">{rows_xml}</table:table>'
        "</office:spreadsheet></office:body></office:document-content>"
    )
    kind = "application/vnd.oasis.opendocument.spreadsheet"
    return packed({"mimetype": kind, "META-INF/manifest.xml": "<m/>", "content.xml": content})

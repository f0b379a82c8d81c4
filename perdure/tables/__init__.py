"""Tables as people save them, for attachments and batches alike.

`reading.py` turns a file's bytes into text or sheets, and that is all an attachment needs. For a
batch, `delimited.py` makes a sheet of text, `layout.py` finds its header and its records, and
`values.py` spells their dates and numbers in one way. Whatever could be read in two ways is
refused, since a record may become a payment.
"""

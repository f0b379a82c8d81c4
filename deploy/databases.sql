-- Perdure's own database is the default one, named after the user.
CREATE DATABASE temporal;
CREATE DATABASE temporal_visibility;

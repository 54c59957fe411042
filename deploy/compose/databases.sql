-- Run once, when the volume is new. The image has already made the database `temporal`.
CREATE DATABASE temporal_visibility;

-- Nodes run with the store's password in their environment, so it opens nothing of Temporal's.
\getenv store_password STORE_PASSWORD
CREATE ROLE perdure LOGIN PASSWORD :'store_password';
CREATE DATABASE perdure OWNER perdure;
REVOKE CONNECT ON DATABASE temporal, temporal_visibility FROM PUBLIC;

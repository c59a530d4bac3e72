apiVersion: v2
name: sftpost
description: Delivers records and files to partners' SFTP, FTP and FTPS servers.
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [sftp, ftp, ingestion]

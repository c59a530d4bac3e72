apiVersion: v2
name: sftpost
description: POST a batch of records; get 200 once its files are on the partner's SFTP server.
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [sftp, ftp, ingestion]

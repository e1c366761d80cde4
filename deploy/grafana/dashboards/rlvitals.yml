apiVersion: 1
providers:
  - name: rlvitals
    type: file
    folder: rlvitals
    folderUid: rlvitals # As `rlvitals grafana push` has it, or that would make a second folder.
    options:
      path: /etc/grafana/rlvitals
